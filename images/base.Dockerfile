# A shell, git and the usual text tools, on any Debian or Ubuntu.
# Where no registry can be reached: mmdebstrap --variant=apt stable root.tar && pinfold image build base --parent root.tar
ARG PARENT=debian:stable-slim
FROM ${PARENT}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates curl git jq less make patch procps \
    && rm -rf /var/lib/apt/lists/*
ENV LANG=C.UTF-8
