# Copy to .github/workflows/, and set the install command and the config to your own.
name: throughput
on: pull_request
permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the merge commit, and the base branch as its first parent
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install ipubench and your project
        run: pip install -r requirements.txt -e .
      - name: Gate
        # An inconclusive verdict (3) is reported, but does not block the pull request.
        run: >
          ipubench gate --base HEAD^ --config configs/train.yaml
          --output gate.json --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY" || [ $? -eq 3 ]
      - name: Report
        if: ${{ !cancelled() && hashFiles('gate.json') != '' }}
        run: ipubench report gate.json --output gate.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: throughput
          path: gate.*
