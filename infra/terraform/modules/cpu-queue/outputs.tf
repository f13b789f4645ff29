output "queue_name" {
  description = "Name of the queue."
  value       = module.queue.name
}

output "queue_arn" {
  description = "ARN of the queue."
  value       = module.queue.arn
}

output "compute_environment_arn" {
  description = "ARN of the compute environment."
  value       = aws_batch_compute_environment.this.arn
}
