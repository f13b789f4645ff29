# There is no provider block: the region and credentials come from the environment, and another
# configuration can call this directory as a module.

data "aws_partition" "current" {}
data "aws_region" "current" {}
data "aws_caller_identity" "current" {}

locals {
  partition = data.aws_partition.current.partition
  region    = data.aws_region.current.region
  account   = data.aws_caller_identity.current.account_id
  # IAM names are global, so one name must be able to serve in two regions.
  iam_name  = "${var.name}-${local.region}"
  stack_tag = "metaflow-multinode:stack"
  tags      = merge(var.tags, { (local.stack_tag) = var.name })

  security_group_ids   = concat([module.network.security_group_id], var.extra_security_group_ids)
  instance_profile_arn = coalesce(var.existing_instance_profile_arn, one(module.instance_profile[*].arn))
  cpu_queue_arn        = coalesce(var.existing_cpu_queue_arn, one(module.cpu_queue[*].queue_arn))
  bucket               = var.existing_bucket == null ? module.datastore[0].bucket : var.existing_bucket.name
}

module "network" {
  source = "./modules/network"

  name                         = var.name
  cidr_block                   = var.vpc_cidr_block
  vpc_id                       = var.vpc_id
  subnet_ids                   = var.subnet_ids
  amend_default_security_group = var.amend_default_security_group
  uses_efa                     = anytrue([for pool in module.pool : pool.node.efa_interfaces > 0])
  tags                         = local.tags
}

module "instance_profile" {
  source = "./modules/instance-profile"
  count  = var.existing_instance_profile_arn == null ? 1 : 0

  name = "${local.iam_name}-instance"
  tags = local.tags
}

module "cpu_queue" {
  source = "./modules/cpu-queue"
  count  = var.existing_cpu_queue_arn == null ? 1 : 0

  name                 = "${var.name}-cpu"
  max_vcpus            = var.cpu_queue.max_vcpus
  instance_types       = var.cpu_queue.instance_types
  disk_gib             = var.cpu_queue.disk_gib
  subnet_ids           = values(module.network.subnets)[*].id
  security_group_ids   = local.security_group_ids
  instance_profile_arn = local.instance_profile_arn
  tags                 = local.tags
}

module "datastore" {
  source = "./modules/datastore"
  count  = var.existing_bucket == null ? 1 : 0

  name          = var.name
  force_destroy = var.force_destroy_datastore
  tags          = local.tags
}

module "roles" {
  source = "./modules/roles"

  name                 = local.iam_name
  queue_arns           = concat([local.cpu_queue_arn], local.pool_queue_arns)
  bucket               = local.bucket
  kms_key_arn          = one(var.existing_bucket[*].kms_key_arn)
  step_functions       = var.step_functions ? { table = local.table, state_machine_prefix = local.state_machine_prefix } : null
  existing_role_arns   = var.existing_role_arns
  amend_existing_roles = var.amend_existing_roles
  extra_policy_arns    = var.extra_policy_arns
  tags                 = local.tags
}

module "metadata_service" {
  source = "./modules/metadata-service"
  count  = var.metadata_service == null ? 0 : 1

  name               = "${var.name}-metadata"
  iam_name           = "${local.iam_name}-metadata"
  vpc_id             = module.network.vpc_id
  subnet_ids         = module.network.service_subnet_ids
  client_cidr_blocks = concat(module.network.cidr_blocks, var.metadata_service.client_cidr_blocks)
  image              = var.metadata_service.image
  db_instance_class  = var.metadata_service.db_instance_class
  force_destroy      = var.force_destroy_datastore
  log_retention_days = var.log_retention_days
  tags               = local.tags
}
