# docker build --target cpu .    (the default)
# docker build --target gpu .
FROM python:3.12-slim AS build
ENV PATH=/opt/ckv/bin:$PATH PIP_NO_CACHE_DIR=1
# hdrhistogram has no wheel for arm64, so pip compiles it there. Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python -m venv /opt/ckv

FROM build AS build-cpu
# torch's CPU build is several gigabytes smaller than PyPI's.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "${TORCH_INDEX}" torch==2.13.0
COPY . /source
RUN pip install /source

FROM build AS build-gpu
# PyPI's torch brings Triton, and it and faiss-gpu their CUDA libraries, so the host supplies only the driver.
RUN pip install torch==2.13.0
COPY . /source
# The two builds of FAISS own the same folder, so the one must go before the other comes.
RUN pip install /source && pip uninstall --yes faiss-cpu && pip install faiss-gpu==1.15.1

FROM python:3.12-slim AS runtime
RUN useradd --uid 10001 --create-home ckv && install -d -o ckv -m 700 /data
# Compiled kernels are kept with the data, so that only the first start compiles them.
ENV PATH=/opt/ckv/bin:$PATH \
    NUMBA_CACHE_DIR=/data/kernels \
    CKV_STORE=/data/store \
    CKV_HOST=0.0.0.0
VOLUME /data
EXPOSE 50051 8080 9464
ENTRYPOINT ["ckv"]
CMD ["serve", "/models/current"]

FROM runtime AS gpu
# Triton compiles its launchers when the server starts.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-gpu /opt/ckv /opt/ckv
ENV TRITON_CACHE_DIR=/data/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/ckv /opt/ckv
USER 10001
