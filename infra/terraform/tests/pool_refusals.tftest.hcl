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

run "bad_values" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    spot          = true
    max_nodes     = 0
    disk_gib      = 8
    image_id      = "pytorch:latest"
    hardware      = { vcpus = 0, gpus = 8, memory_mib = 1 }
    instance_type = "p4d"

    capacity_timeout_seconds = 60
  }

  expect_failures = [var.spot, var.max_nodes, var.disk_gib, var.image_id, var.hardware, var.instance_type, var.capacity_timeout_seconds]
}

run "reservation_without_a_zone" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    capacity_reservation = { id = "cr-01" }
  }

  expect_failures = [var.capacity_reservation]
}

run "capacity_block_with_a_placement_group" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    availability_zone    = "us-east-1b"
    capacity_reservation = { id = "cr-01", capacity_block = true, placement_group = "theirs" }
  }

  expect_failures = [var.capacity_reservation]
}

run "unknown_type" {
  command = plan

  module {
    source = "./modules/pool"
  }

  override_data {
    target = data.aws_ec2_instance_type_offerings.this
    values = {
      locations = []
    }
  }

  expect_failures = [data.aws_ec2_instance_type_offerings.this]
}

run "zone_without_the_type" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    availability_zone = "us-east-1a"
  }

  expect_failures = [aws_batch_compute_environment.this]
}

run "no_subnet_where_the_type_is" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    subnets = { us-east-1a = { id = "subnet-a", cidr_block = "10.0.0.0/24" } }
  }

  expect_failures = [aws_batch_compute_environment.this]
}

run "subnet_too_small" {
  command = plan

  module {
    source = "./modules/pool"
  }

  variables {
    max_nodes = 51
  }

  expect_failures = [aws_batch_compute_environment.this]
}

run "time_limit_that_batch_refuses" {
  command = plan

  module {
    source = "./modules/queue"
  }

  variables {
    compute_environment_arn  = "arn:aws:batch:us-east-1:123456789012:compute-environment/mock"
    capacity_timeout_seconds = 60
  }

  expect_failures = [var.capacity_timeout_seconds]
}
