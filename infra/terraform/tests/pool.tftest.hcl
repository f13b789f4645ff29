mock_provider "aws" {
  source = "./tests/mocks"
}

variables {
  name                 = "pool"
  instance_type        = "p4d.24xlarge"
  max_nodes            = 4
  security_group_ids   = ["sg-nodes"]
  instance_profile_arn = "arn:aws:iam::123456789012:instance-profile/ecs"
  subnets = {
    us-east-1a = { id = "subnet-a", cidr_block = "10.0.0.0/24" }
    us-east-1b = { id = "subnet-b", cidr_block = "10.0.1.0/24" }
    us-east-1d = { id = "subnet-d", cidr_block = "10.0.3.0/24" }
  }
}

run "p4d" {
  command = plan

  module {
    source = "./modules/pool"
  }

  assert {
    condition     = [for nic in aws_launch_template.this.network_interfaces : "${nic.network_card_index}/${nic.device_index} ${nic.interface_type}"] == ["0/0 efa", "1/1 efa", "2/2 efa", "3/3 efa"]
    error_message = "p4d takes one EFA on each card, at the card's own index."
  }

  assert {
    condition     = alltrue([for nic in aws_launch_template.this.network_interfaces : nic.security_groups == toset(["sg-nodes"])]) && aws_batch_compute_environment.this.compute_resources[0].security_group_ids == null
    error_message = "With EFA, groups belong on every interface and not on the environment."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].subnets == toset(["subnet-b"]) && aws_batch_compute_environment.this.compute_resources[0].placement_group == "pool-us-east-1b"
    error_message = "The pool belongs in the first zone that offers its type, in its own placement group."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].ec2_configuration[0].image_type == "ECS_AL2023_NVIDIA" && output.image_id == null
    error_message = "Batch should choose its current GPU image."
  }

  assert {
    condition     = aws_launch_template.this.metadata_options[0].http_tokens == "required" && aws_launch_template.this.block_device_mappings[0].ebs[0].encrypted == "true"
    error_message = "Nodes need IMDSv2 and an encrypted disk."
  }

  assert {
    condition     = length(aws_launch_template.this.capacity_reservation_specification) + length(aws_launch_template.this.instance_market_options) == 0
    error_message = "A pool is on demand by default."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].allocation_strategy == "BEST_FIT_PROGRESSIVE" && aws_batch_compute_environment.this.update_policy[0].job_execution_timeout_minutes == 360
    error_message = "An on-demand pool can be updated in place, and lets its jobs finish."
  }
}

run "p5" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type     = "p5.48xlarge"
    max_nodes         = 2
    disk_gib          = 500
    availability_zone = "us-east-1d"
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 192
      gpus                   = [{ count = 8, manufacturer = "NVIDIA", memory_size = 1, name = "GPU" }]
      efa_supported          = true
      efa_maximum_interfaces = 32
      maximum_network_cards  = 32
    }
  }

  assert {
    condition     = [for nic in aws_launch_template.this.network_interfaces : "${nic.network_card_index}/${nic.device_index} ${nic.interface_type}"] == [for card in range(32) : "${card}/0 efa"]
    error_message = "p5 takes one EFA on each card, at index 0."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].max_vcpus == 384 && aws_batch_compute_environment.this.compute_resources[0].subnets == toset(["subnet-d"]) && aws_launch_template.this.block_device_mappings[0].ebs[0].volume_size == 500
    error_message = "The cap, zone and disk should be as set."
  }
}

run "p6_b300" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type = "p6-b300.48xlarge"
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 192
      gpus                   = [{ count = 8, manufacturer = "NVIDIA", memory_size = 1, name = "GPU" }]
      efa_supported          = true
      efa_maximum_interfaces = 16
      maximum_network_cards  = 17
    }
  }

  assert {
    condition     = [for nic in aws_launch_template.this.network_interfaces : "${nic.network_card_index}/${nic.device_index} ${nic.interface_type}"] == concat(["0/0 interface"], [for card in range(1, 17) : "${card}/0 efa"])
    error_message = "Card 0 of p6-b300 has no EFA."
  }
}

run "g5_without_efa" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type = "g5.xlarge"
    pull_at_boot  = ["registry.example.com:5000/team/torch@sha256:0a", "team/torch:1", "example.com/it's"]
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 4
      gpus                   = [{ count = 8, manufacturer = "NVIDIA", memory_size = 1, name = "GPU" }]
      efa_supported          = false
      efa_maximum_interfaces = 0
      maximum_network_cards  = 1
    }
  }

  assert {
    condition     = length(aws_launch_template.this.network_interfaces) == 0 && aws_batch_compute_environment.this.compute_resources[0].security_group_ids == toset(["sg-nodes"])
    error_message = "Without EFA, groups belong on the environment."
  }

  assert {
    condition     = flatten(regexall(" pull '(.*)'", base64decode(aws_launch_template.this.user_data))) == ["registry.example.com:5000/team/torch@sha256:0a"]
    error_message = "Only a well-formed name with a registry is pulled at boot."
  }
}

run "no_gpus_and_efa_turned_off" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type = "c5n.18xlarge"
    efa           = false
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 72
      gpus                   = []
      efa_supported          = true
      efa_maximum_interfaces = 1
      maximum_network_cards  = 1
    }
  }

  assert {
    condition     = length(aws_launch_template.this.network_interfaces) == 0 && aws_batch_compute_environment.this.compute_resources[0].ec2_configuration[0].image_type == "ECS_AL2023"
    error_message = "This pool needs neither interfaces nor the GPU image."
  }
}

run "capacity_block" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    availability_zone    = "us-east-1d"
    capacity_reservation = { id = "cr-01", capacity_block = true }
  }

  assert {
    condition     = aws_launch_template.this.capacity_reservation_specification[0].capacity_reservation_target[0].capacity_reservation_id == "cr-01" && aws_launch_template.this.instance_market_options[0].market_type == "capacity-block"
    error_message = "The template should target the block."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].placement_group == null
    error_message = "A block takes no placement group."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].allocation_strategy == "BEST_FIT"
    error_message = "A block takes the strategy of AWS's samples."
  }
}

run "reservation_in_a_placement_group" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    availability_zone    = "us-east-1d"
    capacity_reservation = { id = "cr-01", placement_group = "theirs" }
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].placement_group == "theirs" && length(aws_launch_template.this.instance_market_options) == 0
    error_message = "A reservation is on demand, in the group it was made in."
  }
}

run "p3_16xlarge_that_ec2_does_not_list" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type     = "p3.16xlarge"
    availability_zone = "us-east-1a"
    image_id          = "ami-0abc"
    hardware          = { vcpus = 64, gpus = 8, memory_mib = 499712 }
  }

  override_data {
    target = data.aws_ec2_instance_type_offerings.this
    values = {
      locations = []
    }
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].max_vcpus == 256 && aws_batch_compute_environment.this.compute_resources[0].subnets == toset(["subnet-a"]) && length(aws_launch_template.this.network_interfaces) == 0
    error_message = "The stated hardware and zone should be trusted."
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].ec2_configuration[0].image_id_override == "ami-0abc"
    error_message = "The given image should win."
  }
}

run "p3dn" {
  command = apply

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type = "p3dn.24xlarge"
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 96
      gpus                   = [{ count = 8, manufacturer = "NVIDIA", memory_size = 1, name = "GPU" }]
      efa_supported          = true
      efa_maximum_interfaces = 1
      maximum_network_cards  = 1
    }
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].ec2_configuration[0].image_id_override == "ami-0123" && [for nic in aws_launch_template.this.network_interfaces : "${nic.network_card_index}/${nic.device_index} ${nic.interface_type}"] == ["0/0 efa"]
    error_message = "p3dn needs a named image and has one EFA."
  }
}

run "p3dn_keeps_its_image_when_aws_releases_another" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    instance_type = "p3dn.24xlarge"
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = {
      default_vcpus          = 96
      gpus                   = [{ count = 8, manufacturer = "NVIDIA", memory_size = 1, name = "GPU" }]
      efa_supported          = true
      efa_maximum_interfaces = 1
      maximum_network_cards  = 1
    }
  }

  override_data {
    target = data.aws_ssm_parameter.gpu_image
    values = {
      value = "ami-0456"
    }
  }

  assert {
    condition     = aws_batch_compute_environment.this.compute_resources[0].ec2_configuration[0].image_id_override == "ami-0123"
    error_message = "A new release should not replace the nodes."
  }
}
