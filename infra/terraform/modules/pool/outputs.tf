output "queue_name" {
  description = "Name of the pool's queue."
  value       = module.queue.name
}

output "queue_arn" {
  description = "ARN of the pool's queue."
  value       = module.queue.arn
}

output "availability_zone" {
  description = "The zone in which the nodes start."
  value       = local.zone
}

output "node" {
  description = "vCPUs, GPUs, memory and attached EFA interfaces of one node."
  value       = merge(local.hardware, { efa_interfaces = local.efa_interfaces })
}

output "image_id" {
  description = "The AMI of the nodes, or null where Batch chooses it."
  value       = local.image_id
}

output "compute_environment_arn" {
  description = "ARN of the compute environment."
  value       = aws_batch_compute_environment.this.arn
}
