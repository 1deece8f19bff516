# Copy to .github/workflows/robustness.yml, then fill in ROBUSTBENCH_LM and your model and data.
name: robustness

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # Pin a commit, so that you choose when the attacks become stronger.
  ROBUSTBENCH_LM: git+https://github.com/OWNER/robustbench-lm@COMMIT

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: .github/workflows/robustness.yml
      - name: Install
        # torch's default build brings gigabytes of GPU libraries, which this runner cannot use.
        run: |
          pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
          pip install "robustbench-lm @ $ROBUSTBENCH_LM"
      - name: Attack the model
        # The same data, norm, eps, suite and number of examples as the baseline.
        run: >-
          run-bench eval model.py:build --weights weights.pt --data test.npz
          --norm linf --eps 8/255 --examples 1000 --margins --out candidate
      - name: Compare with the baseline
        # Also after a failed attack, so that the summary says what is missing.
        if: ${{ !cancelled() }}
        run: run-bench check robustness-baseline candidate --markdown verdict.md
      - name: Show the verdict
        if: ${{ !cancelled() }}
        run: cat verdict.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        # The verdict alone: the run folder holds your test data.
        if: ${{ !cancelled() }}
        with:
          name: robustness
          path: verdict.md
