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
      - name: Install
        run: pip install "robustbench-lm @ $ROBUSTBENCH_LM"
      - name: Attack the model
        # The same data, norm, eps, suite and number of examples as the baseline.
        run: >-
          run-bench eval model.py:build --weights weights.pt --data test.npz
          --norm linf --eps 8/255 --examples 1000 --margins --out candidate
      - name: Compare with the baseline
        # Also after a failed attack, so that the summary says what is missing.
        if: ${{ !cancelled() }}
        run: >-
          run-bench check robustness-baseline candidate
          --junit robustness.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: robustness
          path: |
            robustness.xml
            candidate/
