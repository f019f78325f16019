# The server, on the CPU. docs/install.md shows how to run it.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python3 -m venv /opt/forerun && /opt/forerun/bin/pip install --no-cache-dir /source

FROM ${BASE}
COPY --from=build /opt/forerun /opt/forerun
RUN useradd --create-home --uid 1000 forerun && install --directory --owner forerun --group forerun /models
USER 1000
ENV PATH=/opt/forerun/bin:$PATH FORERUN_HOME=/models/forerun HF_HOME=/models/huggingface
# Downloads and converted weights.
VOLUME /models
EXPOSE 8000
# The first start downloads and converts the model. Unlike urllib, http.client ignores proxies.
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["forerun", "serve", "--host", "0.0.0.0", "--port", "8000"]
