services:
  default:
    build: .
    command: sleep 86400
    init: true
  server:
    build: .
    command: httpd -f -p 8080 -h /srv
    init: true
x-e2b:
  cpu_count: 1
  memory_mb: 1024
