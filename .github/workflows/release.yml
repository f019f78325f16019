# Builds a release's files and tests each on its own system. They are kept as artifacts, and published nowhere.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: Wheels on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # pyproject.toml says which wheels, and how each is tested.
      - run: pipx run cibuildwheel==4.4.0 --output-dir dist
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Install it, and test that
        run: |
          python3 -m venv .venv
          .venv/bin/pip install dist/*.tar.gz ml-dtypes pytest pytest-timeout
          .venv/bin/pytest tests/portable
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: docker build --tag forerun .
      - name: Wait until it is healthy, and ask it
        run: |
          docker run --detach --name forerun --publish 127.0.0.1:8000:8000 --volume models:/models \
            forerun HuggingFaceTB/SmolLM2-135M-Instruct
          timeout 600 sh -c 'until docker inspect --format "{{.State.Health.Status}}" forerun | grep -x healthy; do sleep 5; done'
          curl --fail --silent --json '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}' \
            http://127.0.0.1:8000/v1/chat/completions | grep Paris
