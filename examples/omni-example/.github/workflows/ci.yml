# This workflow is for the backend's own repository. Set the variable OMNI_REPOSITORY there to the
# OWNER/NAME of omni's, and OMNI_REF to the release that you support.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lane:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          path: backend
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.OMNI_REPOSITORY }}
          ref: ${{ vars.OMNI_REF }}
          path: omni
      # This runner has no device, so the lane runs the tests that are marked `lane`.
      - run: omni/ci/lane backend --stand-in
