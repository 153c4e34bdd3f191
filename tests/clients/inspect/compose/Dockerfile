# The test puts busybox here, so that no registry is needed.
FROM scratch
COPY --chmod=755 busybox /bin/busybox
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin && mkdir /srv /tmp && echo served >/srv/page"]
