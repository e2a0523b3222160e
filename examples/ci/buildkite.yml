# For a fork of vLLM: add these steps to your pipeline, and set HARNESS and the queues.
# "$$" leaves a variable to the agent's shell.
env:
  HARNESS: git+https://example.com/your-copy/vllm-harness # or a wheel: whatever pip takes
  # A folder that outlives a job on the agent. It keeps the release, compiled kernels and what each case reaches.
  VLLM_HARNESS_CACHE: /var/cache/vllm-harness

steps:
  - label: "vllm-harness: gate"
    if: build.pull_request.id != null
    agents: { queue: cpu }
    timeout_in_minutes: 60 # with an empty cache, every case runs
    artifact_paths: "reports/*"
    command: |
      python3 -m venv .harness && . .harness/bin/activate && pip install "$$HARNESS"
      git fetch origin "$$BUILDKITE_PULL_REQUEST_BASE_BRANCH"
      since=".@$$(git merge-base FETCH_HEAD HEAD)"
      status=0
      vllm-harness check --vllm . --since "$$since" --json reports/check.json || status=$$?
      vllm-harness diff "$$since" . --budget 3m --json reports/diff.json || status=$$?
      vllm-harness report reports/*.json --markdown reports/gate.md --html reports/gate.html || status=$$?
      buildkite-agent annotate --context vllm-harness < reports/gate.md
      exit "$$status"

  - label: "vllm-harness: fuzz {{matrix}}"
    if: build.source == "schedule"
    agents: { queue: cpu }
    timeout_in_minutes: 90
    matrix: [config, kernels, speculative, scheduler, models]
    artifact_paths: "reports/**/*"
    command: |
      python3 -m venv .harness && . .harness/bin/activate && pip install "$$HARNESS"
      vllm-harness fuzz {{matrix}} --vllm . --budget 1h --out reports/findings --html reports/fuzz.html

  - label: "vllm-harness: GPU"
    if: build.source == "schedule"
    agents: { queue: gpu }
    timeout_in_minutes: 120
    artifact_paths: "reports/*"
    command: |
      python3 -m venv .harness && . .harness/bin/activate && pip install "$$HARNESS"
      vllm-harness check --only kernels,speculative --device cuda --vllm . --junit reports/gpu.xml
