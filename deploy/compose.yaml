# Add compose.cuda.yaml or compose.rocm.yaml for the GPUs. See docs/deploy.md.
name: finback

services:
  finback:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ["serve", "${MODEL:-demo}"]
    environment:
      FINBACK_API_KEY: ${FINBACK_API_KEY:?set it to the key that clients will send}
      FINBACK_KV_DISK_DIR: /var/lib/finback/kv
      FINBACK_LOG_FORMAT: json
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - ${MODELS:?set it to the folder of the models}:/models:ro
      - home:/var/lib/finback
    ulimits:
      memlock: -1 # expert offload pins host memory
    init: true
    restart: unless-stopped
    stop_grace_period: 90s # open requests get 30 s, and then the prefix cache is written
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/health")
      start_period: 30m # /health gives 503 while the model loads

volumes:
  home:
