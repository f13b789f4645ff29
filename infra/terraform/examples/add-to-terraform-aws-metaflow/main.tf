# GPU pools for a deployment of terraform-aws-metaflow. That module needs an older AWS provider, so
# this is a configuration of its own, which takes the deployment's outputs as values.

locals {
  profile = jsondecode(var.metaflow_profile_json)

  # Without Step Functions, the deployment's profile holds empty strings for it.
  role_arns = {
    task           = local.profile.METAFLOW_ECS_S3_ACCESS_IAM_ROLE
    step_functions = lookup(local.profile, "METAFLOW_SFN_IAM_ROLE", "")
    events         = lookup(local.profile, "METAFLOW_EVENTS_SFN_ACCESS_IAM_ROLE", "")
  }
}

module "multinode" {
  source = "../.."

  name  = "metaflow-gpu"
  pools = var.pools
  # Gangs keep the deployment's image, if it has one.
  container_image = lookup(local.profile, "METAFLOW_BATCH_CONTAINER_IMAGE", "default")

  update_busy_pools = var.update_busy_pools

  vpc_id                       = var.vpc_id
  subnet_ids                   = var.subnet_ids
  amend_default_security_group = var.amend_default_security_group

  existing_cpu_queue_arn = local.profile.METAFLOW_BATCH_JOB_QUEUE
  existing_role_arns     = { for role, arn in local.role_arns : role => arn if arn != "" }
  existing_bucket = {
    name        = split("/", local.profile.METAFLOW_DATASTORE_SYSROOT_S3)[2]
    kms_key_arn = var.datastore_s3_bucket_kms_key_arn
  }

  step_functions       = local.role_arns.step_functions != ""
  existing_table_name  = lookup(local.profile, "METAFLOW_SFN_DYNAMO_DB_TABLE", null)
  state_machine_prefix = lookup(local.profile, "METAFLOW_SFN_STATE_MACHINE_PREFIX", "")
}
