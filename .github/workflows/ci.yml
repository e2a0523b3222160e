name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM, which takes 9 GB for each torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: bash .ci/run

  gate:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: pip install .
      - uses: actions/cache@v4
        with:
          path: ~/.cache/vllm-harness/triton
          key: triton-${{ github.run_id }}
          restore-keys: triton-
      - run: vllm-harness check --markdown "$GITHUB_STEP_SUMMARY"
      - run: vllm-harness golden prove --by reverts

  fuzz:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        suite: [config, kernels, speculative, scheduler, models]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: pip install .
      - run: >-
          vllm-harness fuzz ${{ matrix.suite }} --budget 30m
          --out reports/findings --html reports/fuzz.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: fuzz-${{ matrix.suite }}
          path: reports

  newest-release:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: pip install .
      - name: Find the newest release
        shell: bash
        run: echo vllm | uv pip compile --quiet --no-deps --no-header --no-annotate - | sed 's/^vllm==/NEWEST=/' >> "$GITHUB_ENV"
      - run: vllm-harness doctor --vllm "$NEWEST"
      - if: ${{ !cancelled() }}
        run: vllm-harness check --vllm "$NEWEST" --markdown "$GITHUB_STEP_SUMMARY"
