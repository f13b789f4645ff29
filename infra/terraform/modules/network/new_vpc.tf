data "aws_region" "current" {}

data "aws_availability_zones" "all" {
  filter {
    name   = "zone-type"
    values = ["availability-zone"]
  }
}

locals {
  # Subnets are free, so every zone gets one and any pool finds its own. The range follows the zone's
  # letter, not its place in the list, so that a zone added by AWS moves no subnet.
  zone_letters = ["a", "b", "c", "d", "e", "f", "g"]
  private_ranges = {
    for zone in data.aws_availability_zones.all.names :
    zone => cidrsubnet(var.cidr_block, 3, index(local.zone_letters, substr(zone, -1, 1)))
    if local.new_vpc && contains(local.zone_letters, substr(zone, -1, 1))
  }
  public_range = cidrsubnet(cidrsubnet(var.cidr_block, 3, 7), 5, 0)

  # These old zones lack some services, so the NAT gateway and the metadata service avoid them.
  old_zone_ids = ["use1-az3", "apne1-az3"]
  current_zones = [
    for i, zone in data.aws_availability_zones.all.names :
    zone if !contains(local.old_zone_ids, data.aws_availability_zones.all.zone_ids[i])
  ]
  nat_zone = local.current_zones[0]
}

resource "aws_vpc" "this" {
  count = local.new_vpc ? 1 : 0

  cidr_block = var.cidr_block
  # Without DNS names, a node's host name does not resolve to its own interface.
  enable_dns_hostnames = true
  tags                 = local.tags
}

resource "aws_subnet" "private" {
  for_each = local.private_ranges

  vpc_id            = local.vpc_id
  availability_zone = each.key
  cidr_block        = each.value
  tags              = merge(var.tags, { Name = "${var.name}-private-${each.key}" })
}

resource "aws_route_table" "private" {
  count = local.new_vpc ? 1 : 0

  vpc_id = local.vpc_id
  tags   = merge(var.tags, { Name = "${var.name}-private" })
}

resource "aws_route_table_association" "private" {
  for_each = local.private_ranges

  subnet_id      = aws_subnet.private[each.key].id
  route_table_id = aws_route_table.private[0].id
}

# Artifacts, checkpoints and private ECR layers bypass the NAT gateway, which charges by the gigabyte.
resource "aws_vpc_endpoint" "s3" {
  count = local.new_vpc ? 1 : 0

  vpc_id            = local.vpc_id
  service_name      = "com.amazonaws.${data.aws_region.current.region}.s3"
  vpc_endpoint_type = "Gateway"
  route_table_ids   = [aws_route_table.private[0].id]
  tags              = local.tags
}
