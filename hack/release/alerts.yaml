# Example Prometheus rules; docs/monitoring.md explains them. Under the Prometheus Operator, this is the spec of a
# PrometheusRule.
groups:
  - name: capve
    rules:
      - alert: CapveDown
        expr: absent(capve_build_info)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No capve is scraped, so machines are probably neither made nor deleted.
          description: kubectl -n capve-system get pods
      - alert: CapveProxmoxUnavailable
        expr: sum by (reason) (capve_clusters{state="trouble"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} clusters cannot use Proxmox: {{ $labels.reason }}."
          description: kubectl describe pveclusters -A
      - alert: CapveMachinesInTrouble
        expr: sum by (reason) (capve_machines{state="trouble"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} machines say {{ $labels.reason }}."
          description: kubectl get pvemachines -A
      - alert: CapveBootstrapKeepsFailing
        expr: sum by (verdict, cause) (increase(capve_bootstrap_verdicts_total{verdict=~"Failed|TimedOut"}[1h])) > 2
        labels: {severity: warning}
        annotations:
          summary: "Guests keep ending in {{ $labels.verdict }}: {{ $labels.cause }}."
          description: Run `capve status -A`, or see status.recentFailures of the PveClusters.
      - alert: CapveVMsKeepBeingRemade
        expr: sum(increase(capve_vm_recreations_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: VMs keep failing before their first boot.
          description: kubectl get events -A --field-selector reason=VMCreateFailed
      - alert: CapveProxmoxCallsLost
        expr: >-
          sum(rate(capve_proxmox_calls_total{outcome=~"unreachable|lost|host_unreachable|no_quorum"}[10m]))
          / sum(rate(capve_proxmox_calls_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to Proxmox get no usable answer."
      - alert: CapvePassesFailing
        expr: sum by (kind) (rate(capve_reconciles_total{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Passes over {{ $labels.kind }} objects keep breaking off."
          description: kubectl -n capve-system logs deploy/capve-manager | grep 'the pass failed'
