# Copy to .github/workflows/, and set the branch, the install command and the config to your own.
name: throughput
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
env:
  CONFIG: configs/train.yaml

jobs:
  gate:
    if: github.event_name == 'pull_request'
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
        # The verdict and its explanation are in the job's summary before a regression (1) fails the step.
        # An inconclusive verdict (3) raises a warning, but does not block the pull request.
        run: |
          code=0
          ipubench gate --base HEAD^ --config "$CONFIG" \
            --output gate.json --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY" || code=$?
          if [ "$code" -eq 3 ]; then
            echo "::warning title=Throughput was not checked::The gate was inconclusive; the job's summary says why."
          else
            exit "$code"
          fi
      - name: Report
        if: ${{ !cancelled() && hashFiles('gate.json') != '' }}
        run: ipubench report gate.json --output gate.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: throughput
          path: gate.*

  # The results are kept on a branch of their own, because caches and artifacts expire.
  history:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install ipubench and your project
        run: pip install -r requirements.txt -e .
      - name: Fetch the history
        run: |
          git worktree add --detach "$RUNNER_TEMP/history"
          cd "$RUNNER_TEMP/history"
          if git ls-remote --exit-code --heads origin throughput-history; then
            git fetch --depth 1 origin throughput-history
            git switch --create throughput-history FETCH_HEAD
          else
            git switch --orphan throughput-history
          fi
      - name: Measure
        run: |
          for run in 1 2 3; do
            ipubench train --config "$CONFIG" --output "$RUNNER_TEMP/history/$GITHUB_SHA-$GITHUB_RUN_ATTEMPT-$run.json"
          done
      - name: Keep the results
        run: |
          cd "$RUNNER_TEMP/history"
          git add .
          git -c user.name=ipubench -c user.email=ipubench@users.noreply.github.com commit -m "Measure $GITHUB_SHA"
          # Jobs may overlap, because a concurrency group would cancel those that wait. Each adds its own files.
          for _ in 1 2 3 4 5; do
            git push origin throughput-history && exit
            git fetch --depth 1 origin throughput-history
            git reset --mixed FETCH_HEAD
            git add --ignore-removal .
            git -c user.name=ipubench -c user.email=ipubench@users.noreply.github.com commit -m "Measure $GITHUB_SHA"
            git checkout -- .
          done
          exit 1
      - name: Report
        run: ipubench report "$RUNNER_TEMP/history" --output history.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: throughput-history
          path: history.html
