FROM tasks/shell:1
WORKDIR /app
COPY numbers .
CMD ["bash"]
