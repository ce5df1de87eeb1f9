# Sends each user to one replica, by the `x-ckv-user` header, so that their codes are resident there.
# Any replica answers correctly: a call without the header goes to one at random.
#
# To use it outside the chart, change `collectivekv-replicas` to a name that resolves to every replica.
static_resources:
  listeners:
    - name: grpc
      address:
        socket_address: {address: 0.0.0.0, port_value: 50050}
      # A call can be retried only while it fits here, and a message may have 4 MiB.
      per_connection_buffer_limit_bytes: 5242880
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: collectivekv
                codec_type: HTTP2
                stream_idle_timeout: 0s
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: collectivekv
                      domains: ["*"]
                      routes:
                        # Calls that only read are sent again whatever became of the first try.
                        - match:
                            safe_regex:
                              regex: /collectivekv\.v1\.\w+/(SimilarItems|GetHistory|GetItems|GetModel)
                          route: &repeatable
                            cluster: replicas
                            hash_policy: &by_user [{header: {header_name: x-ckv-user}}]
                            timeout: 0s
                            max_stream_duration: &callers_deadline {grpc_timeout_header_max: 0s}
                            # Never RESOURCE_EXHAUSTED: that would feed an overload.
                            retry_policy:
                              retry_on: connect-failure,refused-stream,reset,unavailable
                              num_retries: 3
                              host_selection_retry_max_attempts: 10
                              retry_host_predicate: &elsewhere
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        # So are calls whose sender vouches that each event has an `event_id`.
                        - match:
                            safe_regex:
                              regex: /collectivekv\.v1\.RecommenderService/(Ingest|Recommend|BatchRecommend|Rank)
                            headers: [{name: x-ckv-idempotent, string_match: {exact: "true"}}]
                          route: *repeatable
                        # Any other might count twice, so it is sent again only if no replica saw it.
                        - match: {prefix: /}
                          route:
                            cluster: replicas
                            hash_policy: *by_user
                            timeout: 0s
                            max_stream_duration: *callers_deadline
                            retry_policy:
                              retry_on: connect-failure,refused-stream,reset-before-request
                              num_retries: 3
                              host_selection_retry_max_attempts: 10
                              retry_host_predicate: *elsewhere

  clusters:
    - name: replicas
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      dns_refresh_rate: 2s
      ignore_health_on_host_removal: true
      connect_timeout: 1s
      load_assignment:
        cluster_name: replicas
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: collectivekv-replicas, port_value: 50051}
      # Envoy's ring is rescaled when replicas come or go, which moves users between those that stay.
      lb_policy: MAGLEV
      # Otherwise, once most replicas are down, the dead ones get calls again.
      common_lb_config: {healthy_panic_threshold: {value: 0}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              connection_keepalive: {interval: 15s, timeout: 10s}
      health_checks:
        - grpc_health_check: {}
          interval: 1s
          no_traffic_interval: 1s
          # An overloaded replica is slow to answer, and taking it out would overload the next.
          timeout: 5s
          unhealthy_threshold: 3
          healthy_threshold: 1
      # A replica's death fails all its calls at once, and by default only three may be retried at a time.
      circuit_breakers:
        thresholds: [{max_requests: 65536, max_pending_requests: 65536, max_retries: 8192}]
