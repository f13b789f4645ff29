locals {
  efa_interfaces = var.efa ? local.hardware.efa_interfaces : 0

  # Where a type has one card more than it has EFAs (p6-b300), card 0 carries IP traffic only.
  first_efa_card = local.efa_interfaces > 1 && local.network_cards == local.efa_interfaces + 1 ? 1 : 0

  # The layouts of AWS's own Batch samples. They leave a slot on card 0 for the container's interface.
  interfaces = [
    for card in range(local.first_efa_card + local.efa_interfaces) : {
      card   = card
      device = contains(["p4d", "p4de"], local.family) ? card : 0
      type   = card < local.first_efa_card ? "interface" : "efa"
    }
  ]
}

resource "aws_launch_template" "this" {
  name_prefix            = "${var.name}-"
  update_default_version = true
  user_data              = base64encode(local.user_data)
  tags                   = var.tags

  block_device_mappings {
    device_name = "/dev/xvda"

    ebs {
      volume_type = "gp3"
      volume_size = var.disk_gib
      # At the default 125 MiB/s, the whole gang waits minutes for a CUDA image to unpack.
      throughput            = 500
      encrypted             = true
      delete_on_termination = true
    }
  }

  metadata_options {
    http_endpoint = "enabled"
    http_tokens   = "required"
    # Containers of ordinary steps are two hops away, and Metaflow asks for instance facts in each.
    http_put_response_hop_limit = 2
  }

  dynamic "network_interfaces" {
    for_each = local.interfaces

    content {
      network_card_index    = network_interfaces.value.card
      device_index          = network_interfaces.value.device
      interface_type        = network_interfaces.value.type
      security_groups       = var.security_group_ids
      delete_on_termination = true
    }
  }

  dynamic "capacity_reservation_specification" {
    for_each = var.capacity_reservation[*]

    content {
      capacity_reservation_target {
        capacity_reservation_id = capacity_reservation_specification.value.id
      }
    }
  }

  dynamic "instance_market_options" {
    for_each = local.is_capacity_block ? ["capacity-block"] : []

    content {
      market_type = instance_market_options.value
    }
  }
}
