data "aws_ec2_instance_type_offerings" "skippable" {
  for_each = { for key, pool in var.pools : key => pool if pool.skip_if_unavailable }

  filter {
    name   = "instance-type"
    values = [each.value.instance_type]
  }
}

locals {
  skipped_pools = [
    for key, offerings in data.aws_ec2_instance_type_offerings.skippable : key if length(offerings.locations) == 0
  ]
  pools = { for key, pool in var.pools : key => pool if !contains(local.skipped_pools, key) }

  # A gang must not span zones, so each zone of a pool is an environment and a queue of its own. The
  # first has the pool's bare name, so that adding a zone leaves the existing queue alone.
  zones_by_pool = {
    for key, pool in local.pools : key => [
      for i, zone in coalescelist(pool.availability_zones, [pool.availability_zone]) :
      merge(pool, { key = i == 0 ? key : "${key}-${zone}", availability_zone = zone })
    ]
  }
  pool_zones = { for zone in flatten(values(local.zones_by_pool)) : zone.key => zone }

  # Spelt out, not read from the queues, so that a pool that Batch refuses holds up neither roles nor profile.
  queue_names = { for key in keys(local.pool_zones) : key => "${var.name}-${key}" }
  pool_queue_arns = [
    for name in local.queue_names : "arn:${local.partition}:batch:${local.region}:${local.account}:job-queue/${name}"
  ]

  # AWS's image is built on CUDA 13, which the V100s of p3 cannot run.
  boot_images = {
    for key, pool in local.pool_zones : key => [
      for image in compact([lookup(local.images, "gangs", lookup(local.images, "steps", ""))]) :
      image if !(startswith(pool.instance_type, "p3") && local.gang_image == local.aws_images.gang)
    ]
  }
}

check "every_pool_is_available" {
  assert {
    condition = length(local.skipped_pools) == 0
    error_message = join(" ", concat(
      [for key in local.skipped_pools : "Pool ${key} is left out: ${local.region} does not offer ${var.pools[key].instance_type}."],
      ["The rest of the stack is not affected. To silence this, set pools without it."],
    ))
  }
}

module "pool" {
  source   = "./modules/pool"
  for_each = local.pool_zones

  name                     = local.queue_names[each.key]
  instance_type            = each.value.instance_type
  max_nodes                = each.value.max_nodes
  availability_zone        = each.value.availability_zone
  disk_gib                 = each.value.disk_gib
  efa                      = each.value.efa
  image_id                 = each.value.image_id
  capacity_timeout_seconds = each.value.capacity_timeout_seconds
  capacity_reservation     = each.value.capacity_reservation
  hardware                 = each.value.hardware
  spot                     = each.value.spot
  pull_at_boot             = each.value.pull_at_boot != null ? each.value.pull_at_boot : local.boot_images[each.key]

  subnets              = module.network.subnets
  security_group_ids   = local.security_group_ids
  instance_profile_arn = local.instance_profile_arn
  update_while_busy    = var.update_busy_pools
  tags                 = local.tags

  # An account's first environment makes Batch's service-linked role, and IAM lets only one caller make it.
  create_after = module.cpu_queue[*].compute_environment_arn
}
