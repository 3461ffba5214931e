# Gives compose.yaml's service one GPU. Needs the NVIDIA Container Toolkit.
services:
  crispseg:
    environment:
      CRISPSEG_DEVICE: cuda # so that an unusable GPU is an error, not a slow server
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
