# A tag such as v1.2.3 becomes a GitHub release with wheels, the source archive and the chart, and three images.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE }}

jobs:
  versions:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: scripts/check_versions.py "$GITHUB_REF_NAME"
      - run: ': "${IMAGE:?set this repository variable to REGISTRY/OWNER/NAME, where the images are to go}"'

  archives:
    needs: versions
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist --outdir dist
      - run: pipx run build --outdir dist clients/python
      - run: helm package charts/graft --destination dist
      - uses: actions/upload-artifact@v4
        with: { name: archives, path: dist }

  wheels:
    needs: versions
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      # Its settings are in pyproject.toml.
      - run: pipx run 'cibuildwheel>=4,<5' --output-dir dist
      - uses: actions/upload-artifact@v4
        with: { name: "wheels-${{ matrix.runner }}", path: dist }

  images:
    needs: [archives, wheels]
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "", suffix: "" }
          - { torch: cu126, suffix: -cuda12 }
          - { torch: cpu, suffix: -cpu }
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      TORCH_BACKEND: ${{ matrix.torch }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: |
          docker build --tag graft --build-arg TORCH_BACKEND \
            --build-arg GIT_SHA="$GITHUB_SHA" --build-arg DOCKER_LABEL="${GITHUB_REF_NAME#v}$SUFFIX" \
            --label org.opencontainers.image.source="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Serve a request
        run: |
          docker run --detach --name graft --shm-size 1g --publish 8080:80 graft \
            --model-id HuggingFaceTB/SmolLM2-135M-Instruct
          trap 'docker logs graft' EXIT
          curl --fail --retry 60 --retry-delay 5 --retry-all-errors 127.0.0.1:8080/generate \
            --json '{"inputs": "Once", "parameters": {"max_new_tokens": 8}}'
          docker stop graft
      - name: Push
        env:
          # GitHub's own registry takes the job's token.
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          for tag in "${GITHUB_REF_NAME#v}" latest; do
            docker tag graft "$IMAGE:$tag$SUFFIX"
            docker push "$IMAGE:$tag$SUFFIX"
          done

  release:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with: { path: dist, merge-multiple: true }
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
