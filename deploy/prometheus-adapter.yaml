# Values for the prometheus-adapter chart. They offer the two metrics that our chart's autoscaler reads.
rules:
  custom:
    - seriesQuery: ckv_requests_total{namespace!="",pod!=""}
      resources: &pods
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {as: ckv_requests_per_second}
      # Refused requests count too, so that the rate does not level off when the pods are full.
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[2m]))
    - seriesQuery: ckv_queue_length{namespace!="",pod!=""}
      resources: *pods
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
