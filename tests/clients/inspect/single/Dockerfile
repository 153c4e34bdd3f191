FROM tasks/shell:1
RUN echo built >/built
