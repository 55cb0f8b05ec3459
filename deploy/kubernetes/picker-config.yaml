apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: metrics-data-source
  - type: core-metrics-extractor
    parameters:
      defaultEngine: dogear
      engineConfigs:
        - name: dogear
          queuedRequestsSpec: dogear_host_waiting_requests
          runningRequestsSpec: dogear_host_running_requests
          kvUsageSpec: dogear_host_cache_usage_ratio
  - type: prefix-cache-scorer
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
schedulingProfiles:
  - name: default
    plugins:
      - {pluginRef: prefix-cache-scorer, weight: 3}
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 2}
