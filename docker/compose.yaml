# One machine. WORK is the folder that the container sees, by default the checkout.
#
#     export RUN_AS="$(id -u):$(id -g)"
#     docker compose -f docker/compose.yaml run --rm cpu demo
#     docker compose -f docker/compose.yaml run --rm cuda pretrain pirl --data DATA --out RUN
name: ninefold

x-shared: &shared
  user: ${RUN_AS:?export RUN_AS=UID:GID, so that the files it writes are yours}
  read_only: true
  init: true
  stop_grace_period: 5m # for the last checkpoint
  volumes:
    - ${WORK:-..}:/work
    - scratch:/tmp # keeps compiled kernels and packed data from one run to the next

services:
  cpu:
    <<: *shared
    image: ninefold:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: { FLAVOUR: cpu }

  cuda:
    <<: *shared
    image: ninefold:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
    entrypoint: [ninefold-launch, --standalone, --nproc-per-node=gpu, --]
    shm_size: 2gb # for NCCL, between GPUs that have no direct link
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu, compute, utility, video] }

volumes:
  scratch:
