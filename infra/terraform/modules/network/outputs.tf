output "vpc_id" {
  description = "The VPC, new or given."
  value       = local.vpc_id
}

output "subnets" {
  description = "One private subnet for each availability zone, by the zone's name."
  value       = local.subnets
}

output "service_subnet_ids" {
  description = "Those of the subnets whose zones have every service, Fargate included."
  value       = [for zone, subnet in local.subnets : subnet.id if contains(local.current_zones, zone)]
}

output "cidr_blocks" {
  description = "The VPC's address ranges."
  value       = local.new_vpc ? [var.cidr_block] : data.aws_vpc.existing[0].cidr_block_associations[*].cidr_block
}

output "security_group_id" {
  description = "The group in which nodes reach each other."
  value       = aws_security_group.nodes.id
}

output "default_security_group_id" {
  description = "The VPC's default group, which nodes of EFA pools may get instead."
  value       = local.default_group_id
}
