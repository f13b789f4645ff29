mock_provider "aws" {
  source = "./tests/mocks"
}

run "bad_values" {
  command = plan

  variables {
    name                     = "My Stack"
    existing_cpu_queue_arn   = "my-queue"
    existing_bucket          = { name = "s3://mine" }
    extra_security_group_ids = ["sg-1", "sg-2", "sg-3", "sg-4", "sg-5"]
    pools                    = { cpu = { instance_type = "c5n.18xlarge" } }
  }

  expect_failures = [var.name, var.existing_cpu_queue_arn, var.existing_bucket, var.extra_security_group_ids, var.pools]
}

run "two_pools_claim_one_type" {
  command = plan

  variables {
    pools = {
      a = { instance_type = "p4d.24xlarge" }
      b = { instance_type = "p4d.24xlarge" }
    }
  }

  expect_failures = [var.pools]
}

run "a_reservation_in_two_zones" {
  command = plan

  variables {
    pools = {
      a = { instance_type = "p4d.24xlarge", availability_zones = ["us-east-1b", "us-east-1d"], capacity_reservation = { id = "cr-01" } }
    }
  }

  expect_failures = [var.pools]
}

run "own_image_for_gangs_and_own_cpu_queue" {
  command = plan

  variables {
    pools                  = {}
    multinode_image        = "public.ecr.aws/team/torch:1"
    existing_cpu_queue_arn = "arn:aws:batch:us-east-1:123456789012:job-queue/mine"
  }

  assert {
    condition = jsonencode(output.images) == jsonencode({
      steps = "public.ecr.aws/deep-learning-containers/pytorch:2.13-cpu-amzn2023"
      gangs = "123456789012.dkr.ecr.us-east-1.amazonaws.com/metaflow-multinode-cache/team/torch:1"
    })
    error_message = "Only the stack's own instances may fill the cache."
  }
}

run "only_pools" {
  command = plan

  variables {
    pools = {
      a = { instance_type = "p4d.24xlarge" }
      b = { instance_type = "p4d.24xlarge", in_profile = false }
    }
    step_functions                = false
    container_image               = null
    existing_bucket               = { name = "mine" }
    existing_cpu_queue_arn        = "arn:aws:batch:us-east-1:123456789012:job-queue/mine"
    existing_instance_profile_arn = "arn:aws:iam::123456789012:instance-profile/mine"
    existing_role_arns            = { task = "arn:aws:iam::123456789012:role/mine" }
  }

  assert {
    condition = jsondecode(output.metaflow_profile_json) == {
      METAFLOW_DEFAULT_DATASTORE      = "s3"
      METAFLOW_DATASTORE_SYSROOT_S3   = "s3://mine/metaflow"
      METAFLOW_DATATOOLS_S3ROOT       = "s3://mine/data"
      METAFLOW_BATCH_JOB_QUEUE        = "mine"
      METAFLOW_ECS_S3_ACCESS_IAM_ROLE = "arn:aws:iam::123456789012:role/mine"
      METAFLOW_MULTINODE_QUEUES       = jsonencode({ "p4d.24xlarge" = "metaflow-multinode-a" })
    }
    error_message = "The profile should name what the user brought."
  }

  assert {
    condition     = length(concat(module.cpu_queue, module.datastore, module.instance_profile, aws_dynamodb_table.foreach, aws_ecr_pull_through_cache_rule.public)) == 0
    error_message = "Nothing that the user has should be made again."
  }
}

run "existing_roles_left_alone" {
  command = plan

  module {
    source = "./modules/roles"
  }

  variables {
    name                 = "mf"
    bucket               = "mine"
    queue_arns           = []
    step_functions       = { table = "mine", state_machine_prefix = "" }
    existing_role_arns   = { task = "arn:aws:iam::123456789012:role/team/mine" }
    amend_existing_roles = false
    extra_policy_arns    = { task = ["arn:aws:iam::123456789012:policy/data"] }
  }

  assert {
    condition     = keys(aws_iam_role_policy.this) == ["events", "launcher", "step_functions"]
    error_message = "Only new roles should get a policy."
  }

  assert {
    condition     = aws_iam_role_policy_attachment.extra["task/0"].role == "mine"
    error_message = "An extra policy goes to the role that it names."
  }
}

run "misnamed_roles" {
  command = plan

  module {
    source = "./modules/roles"
  }

  variables {
    name               = "mf"
    bucket             = "mine"
    queue_arns         = []
    existing_role_arns = { job = "arn:aws:iam::123456789012:role/mine" }
    extra_policy_arns  = { launcher = [] }
  }

  expect_failures = [var.existing_role_arns, var.extra_policy_arns]
}
