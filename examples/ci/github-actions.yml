# For a fork of vLLM: copy this to .github/workflows/vllm-harness.yml, and set HARNESS.
name: vllm-harness

on:
  pull_request:
  push:
    branches: [main] # its runs leave the cache that pull requests start from
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

env:
  HARNESS: git+https://example.com/your-copy/vllm-harness # or a wheel: whatever pip takes
  CACHED: | # all named by content, so an old copy costs only time
    ~/.cache/vllm-harness/reach
    ~/.cache/vllm-harness/outcomes
    ~/.cache/vllm-harness/probed
    ~/.cache/vllm-harness/triton

jobs:
  gate:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the history suite reads earlier fixes
          filter: blob:none
      # HEAD is a pull request merged into its base branch, which is HEAD^. A push may bring many commits, so it is
      # judged against the commit that the branch had before. That of a new branch is all zeros.
      - name: Find what to compare with
        env:
          BEFORE: ${{ github.event_name == 'push' && github.event.before || '' }}
        run: |
          if [ -n "${BEFORE//0/}" ]; then git fetch origin "$BEFORE"; else BEFORE=HEAD^; fi
          echo "SINCE=.@$BEFORE" >> "$GITHUB_ENV"
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM, which takes 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: pip install "$HARNESS"
      - uses: actions/cache/restore@v4
        id: cache
        with:
          path: ${{ env.CACHED }}
          key: vllm-harness-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: vllm-harness-
      - name: No new finding
        run: >-
          vllm-harness check --vllm . --since "$SINCE"
          --json reports/check.json --junit reports/check.xml
      - name: No unexpected change
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        run: >-
          vllm-harness diff "$SINCE" . --budget 3m
          --json reports/diff.json --junit reports/diff.xml
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: ${{ env.CACHED }}
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - name: Summary
        if: ${{ !cancelled() }}
        run: >-
          vllm-harness report reports/*.json --html reports/gate.html --markdown "$GITHUB_STEP_SUMMARY"
          --annotations reports/annotations.txt --sarif reports/gate.sarif
      - name: Annotate the changed lines
        if: ${{ !cancelled() }}
        run: cat reports/annotations.txt
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: reports

  nightly-fuzz:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        suite: [config, kernels, speculative, scheduler, models]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM, which takes 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: pip install "$HARNESS"
      - run: >-
          vllm-harness fuzz ${{ matrix.suite }} --vllm . --budget 1h
          --out reports/findings --html reports/fuzz.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fuzz-${{ matrix.suite }}
          path: reports

  # Nightly only: a pull request from outside must not run on your own machine.
  gpu:
    if: github.event_name == 'schedule'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$HARNESS"
      - run: >-
          vllm-harness check --only kernels,speculative --device cuda --vllm .
          --html reports/gpu.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu
          path: reports
