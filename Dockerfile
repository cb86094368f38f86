# docker build -t nanhunt:cpu .
# docker build -t nanhunt:cuda --build-arg VARIANT=cuda .
ARG BASE_IMAGE=python:3.11-slim-bookworm
ARG VARIANT=cpu

FROM ${BASE_IMAGE} AS venv
ENV PATH=/opt/nanhunt/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/nanhunt
WORKDIR /src
COPY constraints.txt pyproject.toml ./
# The dependencies get a layer of their own, which a change to the source leaves alone.
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt

FROM venv AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --no-deps ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch \
    && pip install -c constraints.txt -r requirements.txt

# PyPI's torch brings the CUDA libraries, which onnxruntime-gpu shares. That must never lie beside onnxruntime.
FROM venv AS cuda
RUN sed -i -E 's/^onnxruntime([=>])/onnxruntime-gpu\1/' requirements.txt constraints.txt \
    && pip install -c constraints.txt -r requirements.txt

FROM ${VARIANT} AS built
COPY . .
RUN pip install --no-deps .

FROM ${BASE_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp nanhunt \
    && install -d -o nanhunt -g nanhunt -m 700 /data
COPY --from=built /opt/nanhunt /opt/nanhunt
ENV PATH=/opt/nanhunt/bin:$PATH NANHUNT_DATA=/data NANHUNT_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 7860
ENTRYPOINT ["nanhunt"]
CMD ["serve"]
