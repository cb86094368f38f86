# Copy to .github/workflows/nanhunt.yml. Set the secret NANHUNT_TOKEN, and two variables:
# NANHUNT_URL, the service's address, and NANHUNT_SOURCE, where pip finds nanhunt (git+https://... or a wheel).
name: nanhunt
on: [push]

jobs:
  diagnose:
    runs-on: ubuntu-latest  # or your own runner, if the service is on a private network
    permissions:
      contents: read
      security-events: write
    env:
      NANHUNT_URL: ${{ vars.NANHUNT_URL }}
      NANHUNT_SOURCE: ${{ vars.NANHUNT_SOURCE }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      # Export your model.onnx and batch.npz here.

      - name: Install the client, without torch
        run: |
          pip install httpx jinja2 pydantic rich
          pip install --no-deps "$NANHUNT_SOURCE"
      - name: Diagnose
        env:
          NANHUNT_TOKEN: ${{ secrets.NANHUNT_TOKEN }}
        run: >
          nanhunt submit model.onnx batch.npz --precision fp16 --timeout 1800
          --sarif nanhunt-out/nanhunt.sarif --markdown "$GITHUB_STEP_SUMMARY"

      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('nanhunt-out/nanhunt.sarif') != '' }}
        with:
          sarif_file: nanhunt-out/nanhunt.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nanhunt
          path: nanhunt-out
