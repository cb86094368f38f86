# Add to .gitlab-ci.yml, after the job that exports model.onnx and batch.npz. Set three CI/CD variables:
# NANHUNT_URL, NANHUNT_TOKEN (masked), and NANHUNT_SOURCE, where pip finds nanhunt (git+https://... or a wheel).
nanhunt:
  stage: test
  image: python:3.11
  interruptible: true
  before_script:  # the client, without torch
    - pip install httpx jinja2 pydantic rich
    - pip install --no-deps "$NANHUNT_SOURCE"
  script:
    - nanhunt submit model.onnx batch.npz --precision fp16 --timeout 1800 --junit nanhunt-out/junit.xml
  artifacts:
    when: always
    paths: [nanhunt-out]
    reports:
      junit: nanhunt-out/junit.xml
