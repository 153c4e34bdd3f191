FROM tasks/shell:1
ARG TOKEN=only-for-the-build
ENV GREETING="hello there"
RUN echo worker:x:1500:1500::/home/worker:/bin/bash >>/etc/passwd && install -d -o 1500 /home/worker
USER worker
WORKDIR /home/worker
CMD ["sleep", "infinity"]
