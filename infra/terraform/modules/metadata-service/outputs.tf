output "url" {
  description = "The service's address inside the VPC."
  value       = "http://${aws_lb.this.dns_name}:${local.port}"
}

output "cluster" {
  description = "The ECS cluster whose one task is the service."
  value       = aws_ecs_cluster.this.name
}

output "tunnel_policy_arn" {
  description = "Policy to attach to the people who open a tunnel to the service."
  value       = aws_iam_policy.tunnel.arn
}
