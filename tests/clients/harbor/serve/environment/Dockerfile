FROM tasks/shell:1
WORKDIR /app
RUN mkdir -p /srv && cat /proc/sys/kernel/random/uuid >/srv/secret
CMD ["httpd", "-p", "8080", "-h", "/srv"]
