FROM python:3.12-slim AS build
# The default is torch's CPU build, which is several gigabytes smaller than PyPI's.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/ckv \
    && /opt/ckv/bin/pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch==2.13.0
COPY . /source
RUN /opt/ckv/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/ckv /opt/ckv
RUN useradd --uid 10001 --create-home ckv && install -d -o ckv -m 700 /data
USER 10001
# Compiled kernels are kept with the data, so that only the first start compiles them.
ENV PATH=/opt/ckv/bin:$PATH \
    NUMBA_CACHE_DIR=/data/kernels \
    CKV_STORE=/data/store \
    CKV_HOST=0.0.0.0
VOLUME /data
EXPOSE 50051 9464
ENTRYPOINT ["ckv"]
CMD ["serve", "/models/current"]
