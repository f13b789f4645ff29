output "arn" {
  description = "ARN of the instance profile."
  value       = aws_iam_instance_profile.this.arn
}

output "role_name" {
  description = "Name of the instances' role."
  value       = aws_iam_role.this.name
}
