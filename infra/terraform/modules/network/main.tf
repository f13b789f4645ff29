locals {
  new_vpc = var.vpc_id == null
  vpc_id  = local.new_vpc ? aws_vpc.this[0].id : var.vpc_id
  tags    = merge(var.tags, { Name = var.name })

  subnets = merge(
    { for zone, subnet in aws_subnet.private : zone => { id = subnet.id, cidr_block = subnet.cidr_block } },
    { for zone, found in local.existing_subnets_by_zone : zone => { id = found[0].id, cidr_block = found[0].cidr_block } },
  )
}
