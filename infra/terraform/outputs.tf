locals {
  queues_by_pool = { for key, zones in local.zones_by_pool : key => [for zone in zones : local.queue_names[zone.key]] }
  # A name for a pool with one zone, and otherwise a list in order of preference.
  queues = {
    for key, names in local.queues_by_pool :
    local.pools[key].instance_type => try(one(names), names) if local.pools[key].in_profile
  }

  batch_settings = {
    METAFLOW_DEFAULT_DATASTORE      = "s3"
    METAFLOW_DATASTORE_SYSROOT_S3   = "s3://${local.bucket}/metaflow"
    METAFLOW_DATATOOLS_S3ROOT       = "s3://${local.bucket}/data"
    METAFLOW_BATCH_JOB_QUEUE        = regex("[^/]+$", local.cpu_queue_arn)
    METAFLOW_ECS_S3_ACCESS_IAM_ROLE = module.roles.role_arns.task
    # A string of JSON: Metaflow takes a nested object for the default, and does not hand it on to tasks.
    METAFLOW_MULTINODE_QUEUES = jsonencode(local.queues)
  }

  image_setting_names = {
    steps    = "METAFLOW_BATCH_CONTAINER_IMAGE"
    gangs    = "METAFLOW_MULTINODE_IMAGE"
    launcher = "METAFLOW_MULTINODE_LAUNCHER_IMAGE"
  }
  image_settings = { for use, image in local.images : local.image_setting_names[use] => image }

  metadata_settings = var.metadata_service == null ? {} : {
    METAFLOW_DEFAULT_METADATA = "service"
    METAFLOW_SERVICE_URL      = module.metadata_service[0].url
    # Jobs use this one, also when their user points the other at a tunnel.
    METAFLOW_SERVICE_INTERNAL_URL = module.metadata_service[0].url
  }

  step_functions_settings = !var.step_functions ? {} : merge(
    {
      METAFLOW_SFN_IAM_ROLE               = module.roles.role_arns.step_functions
      METAFLOW_SFN_DYNAMO_DB_TABLE        = local.table
      METAFLOW_EVENTS_SFN_ACCESS_IAM_ROLE = module.roles.role_arns.events
      METAFLOW_MULTINODE_LAUNCHER_ROLE    = module.roles.role_arns.launcher
    },
    { for prefix in compact([local.state_machine_prefix]) : "METAFLOW_SFN_STATE_MACHINE_PREFIX" => prefix },
  )
}

output "metaflow_profile_json" {
  description = "Metaflow's configuration. Save it as ~/.metaflowconfig/config_<profile>.json."
  value       = jsonencode(merge(local.batch_settings, local.image_settings, local.metadata_settings, local.step_functions_settings))
}

output "pools" {
  description = "Queue, zone, cap and hardware of each pool. Further zones of a pool are under <pool>-<zone>."
  value = {
    for key, pool in module.pool : key => merge(pool.node, {
      instance_type       = local.pool_zones[key].instance_type
      max_nodes           = local.pool_zones[key].max_nodes
      queue               = pool.queue_name
      compute_environment = pool.compute_environment_arn
      availability_zone   = pool.availability_zone
      image_id            = pool.image_id
    })
  }
}

output "images" {
  description = "The profile's images for steps, gangs and the launcher, as instances pull them."
  value       = local.images
}

output "image_cache" {
  description = "What stands for public.ecr.aws in the name of an image to be pulled through the cache."
  value       = local.has_cache ? local.cache : null
}

output "metadata_service" {
  description = "The service's url and ECS cluster, and the policy for people who open a tunnel to it."
  value       = one(module.metadata_service)
}

output "network" {
  description = "The VPC, its subnets by zone, and the two groups that a service must admit to serve every node."
  value = {
    vpc_id                    = module.network.vpc_id
    subnet_ids                = { for zone, subnet in module.network.subnets : zone => subnet.id }
    security_group_id         = module.network.security_group_id
    default_security_group_id = module.network.default_security_group_id
  }
}

output "bucket" {
  description = "Name of the datastore's bucket."
  value       = local.bucket
}

output "role_arns" {
  description = "The task role and, with Step Functions, the launcher, step_functions and events roles."
  value       = module.roles.role_arns
}

output "policies" {
  description = "The policy of each role, and that of a user, as JSON."
  value       = module.roles.policies
}

output "user_policy_arn" {
  description = "Policy to attach to the people who run flows."
  value       = module.roles.user_policy_arn
}
