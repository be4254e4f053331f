name: CI

on:
  push:
    branches: [main, "release/**"]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    outputs:
      lanes: ${{ steps.select.outputs.lanes }}
    env:
      RUNS_EVERYTHING: >-
        ${{ github.event_name == 'schedule' || startsWith(github.ref, 'refs/heads/release/') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The last release and the last full run are read from the history.
      - uses: mamba-org/setup-micromamba@v2 # For actionlint.
      - id: select
        env:
          # Empty except for a pull request, so any other event runs every hardware lane.
          BASE: ${{ github.event.pull_request.base.sha }}
        run: echo "lanes=$(ci/lane --changed "$BASE")" >> "$GITHUB_OUTPUT"
      - if: env.RUNS_EVERYTHING != 'true'
        run: .ci/run
      - if: env.RUNS_EVERYTHING == 'true'
        run: .ci/run --all

  # HARDWARE_LANES is a JSON list of the lanes that have a runner with that label.
  hardware:
    needs: checks
    if: vars.HARDWARE_LANES != '' && !github.event.pull_request.head.repo.fork
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(vars.HARDWARE_LANES) }}
    runs-on: [self-hosted, "${{ matrix.lane }}"]
    env:
      LANE: ${{ matrix.lane }}
    steps:
      - uses: actions/checkout@v4
      - if: contains(fromJSON(needs.checks.outputs.lanes), matrix.lane)
        run: ci/lane "$LANE"
