name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the programs that some tests need
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends bubblewrap strace
          # The code reward's sandbox needs user namespaces, which Ubuntu restricts by default.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: bin/test
