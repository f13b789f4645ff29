variable "metaflow_profile_json" {
  description = "The deployment's output of the same name."
  type        = string

  validation {
    condition = alltrue([
      for key in ["METAFLOW_BATCH_JOB_QUEUE", "METAFLOW_DATASTORE_SYSROOT_S3", "METAFLOW_ECS_S3_ACCESS_IAM_ROLE"] :
      can(jsondecode(var.metaflow_profile_json)[key])
    ])
    error_message = "Set metaflow_profile_json to what `terraform output -raw metaflow_profile_json` prints in the deployment."
  }
}

variable "datastore_s3_bucket_kms_key_arn" {
  description = "The deployment's output of the same name."
  type        = string
}

variable "vpc_id" {
  description = "The deployment's VPC."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets for the pools, inside the deployment's vpc_cidr_blocks so that they reach its metadata service."
  type        = list(string)
}

variable "amend_default_security_group" {
  description = "Add the rules that EFA nodes need to the VPC's default security group."
  type        = bool
  default     = false
}

variable "pools" {
  description = "As in the main configuration, which checks the type and has the default."
  type        = any
  default     = null
}

variable "update_busy_pools" {
  description = "Allow a change that replaces a pool's instances while some run."
  type        = bool
  default     = false
}
