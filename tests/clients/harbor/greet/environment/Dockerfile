FROM tasks/shell:1
ARG TOKEN=only-for-the-build
ENV GREETING="hello there"
RUN adduser -D worker
USER worker
WORKDIR /home/worker
CMD ["sleep", "infinity"]
