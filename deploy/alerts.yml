# Each description says what to do. The first rule expects the scrape job to be named collectivekv.
groups:
  - name: collectivekv
    rules:
      - alert: CkvDown
        expr: up{job="collectivekv"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The server cannot be scraped.
          description: Restart it. Acknowledged events are safe.

      - alert: CkvFailing
        expr: |
          sum by (instance) (rate(ckv_requests_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
            / sum by (instance) (rate(ckv_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: More than 1% of requests fail in the server.
          description: Read the log. If it began with a swap, run `ckv model rollback`.

      - alert: CkvStoreFailing
        expr: rate(ckv_store_errors_total[2m]) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The store cannot be read or written. It may be full or unreachable.
          description: >-
            Read the log. Free disk space, or bring Valkey back, which needs no restart. For damage, see
            docs/operations.md.

      - alert: CkvStoreWiped
        expr: increase(ckv_store_losses_total[1h]) > 0
        labels: {severity: page}
        annotations:
          summary: Valkey lost its data. Histories and hidden items may be gone.
          description: >-
            Restore its snapshot, or ingest your log again. Then load the catalogue and the model, and repeat
            recent deletions.

      - alert: CkvOverloaded
        expr: |
          sum by (instance) (rate(ckv_requests_total{code=~"RESOURCE_EXHAUSTED|CANCELLED"}[5m]))
            / sum by (instance) (rate(ckv_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: More than 5% of requests are shed or outlast their deadline.
          description: >-
            See which stage is slow in ckv_stage_duration_seconds. Add workers or replicas, or send batch
            calls.

      - alert: CkvSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(
            ckv_request_duration_seconds_bucket{method=~"Recommend|BatchRecommend|StreamRecommend|Rank"}[5m]
          ))) > 0.25
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Recommendations take more than 250 ms at p99.
          description: >-
            See ckv_stage_duration_seconds, where `rebuild` means cold users, `store` a slow disk, and `queue`
            too much traffic.

      - alert: CkvCacheTooSmall
        expr: |
          rate(ckv_cache_evictions_total[10m])
            / (rate(ckv_cache_hits_total[10m]) + rate(ckv_cache_misses_total[10m])) > 0.5
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Most requests evict a user.
          description: Raise --cache-bytes.

      - alert: CkvManyFallbacks
        expr: |
          sum by (instance) (rate(ckv_recommendations_total{source="popular"}[15m]))
            / sum by (instance) (rate(ckv_recommendations_total[15m])) > 0.5
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Most replies come from popularity and not from the model.
          description: >-
            Check that histories were ingested, under the user ids that the app sends. If
            ckv_ignored_type_events_total is rising, the app may name its event types otherwise than the
            training log did.

      - alert: CkvManyUnknownItems
        expr: |
          sum by (instance) (rate(ckv_unknown_item_events_total[15m]))
            / sum by (instance) (rate(ckv_events_total{status="accepted"}[15m])) > 0.2
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: More than 20% of new events name items that the model lacks.
          description: Retrain, or check that the app and the log spell item ids alike.

      - alert: CkvSwapRefused
        expr: increase(ckv_model_swaps_total{result="refused"}[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: A new model was refused. The old one is still serving.
          description: >-
            The caller was told why. If this server could not follow another's swap, its log says why.

      - alert: CkvWorkersRestarting
        expr: increase(ckv_worker_restarts_total[30m]) > 2
        labels: {severity: ticket}
        annotations:
          summary: Workers keep ending and being restarted.
          description: Read the log. Signal 9 usually means too little memory.

      - alert: CkvDrift
        expr: |
          sum by (job, version) (ckv_drift_weighted_squared_distance)
            / clamp_min(sum by (job, version) (ckv_drift_users), 200) > 2.25
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Live users are over 1.5 standard deviations from those that the model was trained on.
          description: >-
            If it began at once, look for a release or a campaign that changed which events or item ids the
            app sends. Otherwise retrain, which resets it. Drift alone does not show that quality fell.

      # The best model of the last day, at its worst plausible rate, over each model's best plausible rate now.
      - alert: CkvHitRateFell
        expr: |
          max by (job) (
            clamp_min(sqrt(sum by (job, version) (increase(ckv_live_hits_total[1d]))) - 1.5, 0) ^ 2
              / clamp_min(sum by (job, version) (increase(ckv_live_next_events_total[1d])), 1)
          ) / on (job) group_right () (
            (sqrt(sum by (job, version) (increase(ckv_live_hits_total[15m]))) + 2) ^ 2
              / sum by (job, version) (increase(ckv_live_next_events_total[15m]))
          ) > 1.5
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A model's replies hold the next event a third less often than the best of the last day.
          description: >-
            If it began with a swap or a canary, run `ckv model rollback`. Otherwise look for a change in k,
            filters or events.

      - alert: CkvFewItemsRecommended
        expr: |
          (
            sum by (job, version) (ckv_live_reply_items) < sum by (job, version) (ckv_live_catalogue_items)
              or sum by (job, version) (ckv_live_catalogue_items)
          ) / clamp_min(sum by (job, version) (ckv_live_recommended_items), 1) > 50
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A model recommends under 2% of the items that it could.
          description: >-
            If it began with a swap or a canary, run `ckv model rollback`. If narrow filters are the cause,
            raise the threshold.
