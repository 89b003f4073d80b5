# What a batch's pods run: your toolchain, with the pinfold binary that builds this. Commands in a pod see this image.
ARG PARENT=pinfold-base
FROM ${PARENT}
COPY pinfold /usr/local/bin/pinfold
# This fails if the parent's C library is older than the binary's. A static binary runs on any.
RUN ["/usr/local/bin/pinfold", "--version"]
