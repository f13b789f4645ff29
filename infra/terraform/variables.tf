variable "name" {
  description = "Start of every resource's name. Two stacks in one region need two names."
  type        = string
  default     = "metaflow-multinode"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{0,22}[a-z0-9]$", var.name))
    error_message = "Set name to 2 to 24 lower-case letters, digits and hyphens, with a letter first and no hyphen last."
  }
}

variable "tags" {
  description = "Tags for every resource, and for the instances that Batch starts."
  type        = map(string)
  default     = {}
}

variable "pools" {
  description = "A compute environment and a queue for each zone of each entry. docs/terraform.md describes the fields."
  type = map(object({
    instance_type            = string
    max_nodes                = optional(number, 4)
    availability_zone        = optional(string)
    availability_zones       = optional(list(string), [])
    pull_at_boot             = optional(list(string))
    disk_gib                 = optional(number)
    efa                      = optional(bool)
    image_id                 = optional(string)
    capacity_timeout_seconds = optional(number)
    spot                     = optional(bool)
    skip_if_unavailable      = optional(bool, false)
    in_profile               = optional(bool, true)
    capacity_reservation = optional(object({
      id              = string
      capacity_block  = optional(bool, false)
      placement_group = optional(string)
    }))
    hardware = optional(object({
      vcpus          = number
      gpus           = number
      memory_mib     = number
      efa_interfaces = optional(number, 0)
    }))
  }))
  default = {
    p3  = { instance_type = "p3dn.24xlarge", skip_if_unavailable = true }
    p4d = { instance_type = "p4d.24xlarge" }
  }
  nullable = false

  validation {
    condition     = alltrue([for key in keys(var.pools) : can(regex("^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$", key)) && key != "cpu"])
    error_message = "Name each pool with up to 32 letters, digits, hyphens and underscores. The name cpu belongs to the CPU queue."
  }

  validation {
    condition = alltrue([
      for pool in var.pools : length(pool.availability_zones) == 0 ||
      (pool.availability_zone == null && length(distinct(pool.availability_zones)) == length(pool.availability_zones))
    ])
    error_message = "Give a pool availability_zone or availability_zones, not both, and name each zone once."
  }

  validation {
    condition     = alltrue([for pool in var.pools : pool.capacity_reservation == null || length(pool.availability_zones) <= 1])
    error_message = "A capacity reservation is in one zone. Give its pool only that zone, and make another pool for the others."
  }

  validation {
    condition = alltrue([
      for keys in values({ for key, pool in var.pools : pool.instance_type => key... if pool.in_profile }) : length(keys) == 1
    ])
    error_message = "The profile maps an instance type to one pool, which may list several availability_zones. Where pools share a type, set in_profile = false on all but one, and reach those with @batch(queue=...)."
  }
}

# Network

variable "vpc_cidr_block" {
  description = "Address range of the new VPC."
  type        = string
  default     = "10.42.0.0/16"
}

variable "vpc_id" {
  description = "A VPC to use in place of a new one."
  type        = string
  default     = null
}

variable "subnet_ids" {
  description = "Private subnets of vpc_id."
  type        = list(string)
  default     = []
}

variable "amend_default_security_group" {
  description = "Add the rules that EFA nodes need to the default security group of vpc_id."
  type        = bool
  default     = false
}

variable "extra_security_group_ids" {
  description = "More groups for every instance, such as one that your database admits."
  type        = list(string)
  default     = []

  validation {
    condition     = length(var.extra_security_group_ids) <= 4
    error_message = "List at most 4 extra_security_group_ids: a multi-node job takes 5 groups, and one is the nodes' own."
  }
}

# What a flow needs besides GPUs

variable "container_image" {
  description = "The profile's image for steps that name none. By default, AWS's PyTorch image for CPUs. Null leaves Metaflow's, which has no torch."
  type        = string
  default     = "default"
}

variable "multinode_image" {
  description = "The profile's image for gangs that name none. By default, container_image if you set it, or else AWS's PyTorch image for GPUs."
  type        = string
  default     = null
}

variable "image_cache" {
  description = "Pull the profile's images from ECR Public through a cache in the account's private registry."
  type        = bool
  default     = true
  nullable    = false
}

variable "metadata_service" {
  description = "Set to {} for Metaflow's metadata service and its database, private to the VPC."
  type = object({
    client_cidr_blocks = optional(list(string), [])
    image              = optional(string)
    db_instance_class  = optional(string)
  })
  default = null
}

variable "update_busy_pools" {
  description = "Allow a change that replaces a pool's instances while some run. Their gangs then have six hours to end."
  type        = bool
  default     = false
}

variable "cpu_queue" {
  description = "Size of the new queue for ordinary steps and launchers."
  type = object({
    max_vcpus      = optional(number)
    instance_types = optional(list(string))
    disk_gib       = optional(number)
  })
  default  = {}
  nullable = false
}

variable "existing_cpu_queue_arn" {
  description = "A queue to use in place of a new CPU queue."
  type        = string
  default     = null

  validation {
    condition     = var.existing_cpu_queue_arn == null || can(regex("^arn:[a-z-]+:batch:.+:job-queue/.+", var.existing_cpu_queue_arn))
    error_message = "Set existing_cpu_queue_arn to the queue's whole ARN (arn:aws:batch:REGION:ACCOUNT:job-queue/NAME)."
  }
}

variable "existing_bucket" {
  description = "A bucket to use as the datastore in place of a new one, and its customer managed key, if any."
  type        = object({ name = string, kms_key_arn = optional(string) })
  default     = null

  validation {
    condition     = var.existing_bucket == null || can(regex("^[a-z0-9][a-z0-9.-]+$", var.existing_bucket.name))
    error_message = "Set existing_bucket.name to the bucket's bare name, with no s3://, ARN or path."
  }
}

variable "force_destroy_datastore" {
  description = "Let destroy delete the new bucket with every artifact in it, and the metadata database without a last snapshot."
  type        = bool
  default     = false
}

variable "step_functions" {
  description = "Set up the table and the roles that deployed flows need."
  type        = bool
  default     = true
}

variable "state_machine_prefix" {
  description = "Start of the names of deployed flows, to which permissions are confined. By default, name; empty for none."
  type        = string
  default     = null
}

variable "existing_table_name" {
  description = "A DynamoDB table to use in place of a new one."
  type        = string
  default     = null
}

variable "existing_instance_profile_arn" {
  description = "An ECS instance profile to use in place of a new one."
  type        = string
  default     = null
}

variable "existing_role_arns" {
  description = "Roles to use in place of new ones, under the keys task, launcher, step_functions and events."
  type        = map(string)
  default     = {}
}

variable "amend_existing_roles" {
  description = "Give each existing role an inline policy. Otherwise, grant what the output policies lists yourself."
  type        = bool
  default     = true
}

variable "extra_policy_arns" {
  description = "More policies to attach, under the same keys as existing_role_arns."
  type        = map(list(string))
  default     = {}
}

variable "log_retention_days" {
  description = "How long the metadata service's logs are kept. Null keeps them for ever."
  type        = number
  default     = 30
}
