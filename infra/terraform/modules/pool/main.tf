locals {
  is_capacity_block = try(var.capacity_reservation.capacity_block, false)
}

# No service_role: only under Batch's service-linked role can an environment be updated in place.
resource "aws_batch_compute_environment" "this" {
  name_prefix = "${var.name}-"
  type        = "MANAGED"
  tags        = var.tags

  compute_resources {
    type = "EC2"
    # With one type there is nothing to choose, but BEST_FIT rules out updates in place. AWS's samples
    # use it for Capacity Blocks, and nothing says that another strategy launches into one.
    allocation_strategy = local.is_capacity_block ? "BEST_FIT" : "BEST_FIT_PROGRESSIVE"
    instance_type       = [var.instance_type]
    instance_role       = var.instance_profile_arn
    min_vcpus           = 0
    max_vcpus           = var.max_nodes * local.hardware.vcpus
    subnets             = local.subnet[*].id
    placement_group     = local.placement_group
    tags                = merge(var.tags, { Name = var.name })

    # Batch is reported to refuse groups here when the template declares interfaces.
    security_group_ids = length(local.interfaces) == 0 ? var.security_group_ids : null

    ec2_configuration {
      image_type        = local.image_type
      image_id_override = local.image_id
    }

    launch_template {
      launch_template_id = aws_launch_template.this.id
      version            = aws_launch_template.this.latest_version
    }
  }

  # By default, an update ends running jobs after 30 minutes. This is the provider's longest grace.
  dynamic "update_policy" {
    for_each = local.is_capacity_block ? [] : [360]

    content {
      terminate_jobs_on_update      = false
      job_execution_timeout_minutes = update_policy.value
    }
  }

  depends_on = [var.create_after, terraform_data.last_update]

  lifecycle {
    # Batch does not delete an environment while a queue points at it.
    create_before_destroy = true

    precondition {
      condition = contains(local.usable_zones, local.zone)
      error_message = join(" ", [
        "${var.name} needs a zone that offers ${var.instance_type} (${coalesce(join(", ", local.offered_zones), local.zone)})",
        "and has a subnet (${join(", ", keys(var.subnets))}).",
        length(local.usable_zones) > 0
        ? "Change its availability_zone from ${local.zone} to ${join(" or ", local.usable_zones)}."
        : "Add a private subnet in such a zone to subnet_ids, or remove the pool.",
      ])
    }

    precondition {
      condition     = local.addresses_needed <= local.subnet_addresses
      error_message = "${var.max_nodes} nodes of ${var.name} take ${local.addresses_needed} addresses, but the subnet in ${local.zone} has ${local.subnet_addresses}. Lower max_nodes or use a larger subnet."
    }
  }
}

module "queue" {
  source = "../queue"

  name                     = var.name
  compute_environment_arn  = aws_batch_compute_environment.this.arn
  capacity_timeout_seconds = var.capacity_timeout_seconds
  tags                     = var.tags
}
