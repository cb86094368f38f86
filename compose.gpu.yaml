# One worker for each GPU:
#   docker compose -f compose.yaml -f compose.gpu.yaml up -d --build
# On a node with more, add --profile 2gpus, 4gpus or 8gpus before `up`.
x-on-gpu: &on-gpu
  image: nanhunt:cuda
  command: [worker, --device, "cuda:0"]  # each container sees only its own GPU

x-another: &another
  extends: {file: compose.yaml, service: worker}

services:
  web:
    image: nanhunt:cuda
    build:
      args: {VARIANT: cuda}

  worker:
    <<: *on-gpu
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["0"]}]}}}

  worker-1:
    <<: [*another, *on-gpu]
    profiles: [2gpus, 4gpus, 8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["1"]}]}}}

  worker-2:
    <<: [*another, *on-gpu]
    profiles: [4gpus, 8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["2"]}]}}}

  worker-3:
    <<: [*another, *on-gpu]
    profiles: [4gpus, 8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["3"]}]}}}

  worker-4:
    <<: [*another, *on-gpu]
    profiles: [8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["4"]}]}}}

  worker-5:
    <<: [*another, *on-gpu]
    profiles: [8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["5"]}]}}}

  worker-6:
    <<: [*another, *on-gpu]
    profiles: [8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["6"]}]}}}

  worker-7:
    <<: [*another, *on-gpu]
    profiles: [8gpus]
    deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["7"]}]}}}
