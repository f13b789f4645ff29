# The profile's container images, and the private cache through which instances pull them. Straight from
# ECR Public, every pull would cross the NAT gateway and count against 500 GB a month.

locals {
  aws_images = {
    cpu      = "public.ecr.aws/deep-learning-containers/pytorch:2.13-cpu-amzn2023"
    gang     = "public.ecr.aws/deep-learning-containers/pytorch:2.13-cu133-amzn2023"
    launcher = "public.ecr.aws/docker/library/python:3.12-slim"
  }

  # Only instances with the stack's own role are known to be allowed to fill the cache.
  has_cache       = var.image_cache && var.existing_instance_profile_arn == null
  cpu_uses_cache  = local.has_cache && var.existing_cpu_queue_arn == null
  cache_prefix    = "${var.name}-cache"
  cache           = "${local.account}.dkr.ecr.${local.region}.${data.aws_partition.current.dns_suffix}/${local.cache_prefix}"
  public_registry = "/^public\\.ecr\\.aws\\//"

  # Someone's own container_image has their packages, so it serves their gangs too.
  uses_aws_images = var.container_image == "default"
  step_image      = local.uses_aws_images ? local.aws_images.cpu : var.container_image
  gang_image      = local.uses_aws_images ? coalesce(var.multinode_image, local.aws_images.gang) : var.multinode_image

  images = merge(
    { for image in compact([local.step_image]) : "steps" => local.cpu_uses_cache ? replace(image, local.public_registry, "${local.cache}/") : image },
    { for image in compact([local.gang_image]) : "gangs" => local.has_cache ? replace(image, local.public_registry, "${local.cache}/") : image },
    local.cpu_uses_cache && var.step_functions ? { launcher = replace(local.aws_images.launcher, local.public_registry, "${local.cache}/") } : {},
  )
}

resource "aws_ecr_pull_through_cache_rule" "public" {
  count = local.has_cache ? 1 : 0

  ecr_repository_prefix = local.cache_prefix
  upstream_registry_url = "public.ecr.aws"
}

resource "aws_iam_role_policy" "fill_cache" {
  count = local.has_cache ? 1 : 0

  name = "fill-image-cache"
  role = module.instance_profile[0].role_name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Sid      = "FillImageCache"
      Effect   = "Allow"
      Action   = ["ecr:BatchImportUpstreamImage", "ecr:CreateRepository"]
      Resource = ["arn:${local.partition}:ecr:${local.region}:${local.account}:repository/${local.cache_prefix}/*"]
    }]
  })
}

# The first pull would make these, but then nothing would expire their images or delete them.
resource "aws_ecr_repository" "cached" {
  for_each = toset([for image in local.aws_images : regex("/(.+):", image)[0] if local.has_cache])

  name         = "${local.cache_prefix}/${each.key}"
  force_delete = true
  tags         = local.tags
}

resource "aws_ecr_lifecycle_policy" "cached" {
  for_each = aws_ecr_repository.cached

  repository = each.value.name
  policy = jsonencode({
    rules = [{
      rulePriority = 1
      description  = "Each patch release moves the tag, and leaves the last image behind"
      selection    = { tagStatus = "untagged", countType = "sinceImagePushed", countUnit = "days", countNumber = 30 }
      action       = { type = "expire" }
    }]
  })
}
