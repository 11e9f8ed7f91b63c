# Several GPUs in one machine. For another number than 8, add --num_processes N.
#   accelerate launch --config_file launch/multi-gpu.yaml -m mlmkit train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 8
