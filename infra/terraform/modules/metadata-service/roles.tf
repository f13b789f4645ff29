data "aws_partition" "current" {}
data "aws_caller_identity" "current" {}

locals {
  partition = data.aws_partition.current.partition
  account   = data.aws_caller_identity.current.account_id
  region    = data.aws_region.current.region

  statements = {
    # ECS uses this role to start the container.
    execution = [
      { Action = ["ssm:GetParameters"], Resource = [aws_ssm_parameter.password.arn] },
      { Action = ["logs:CreateLogStream", "logs:PutLogEvents"], Resource = ["${aws_cloudwatch_log_group.this.arn}:*"] },
      # For a copy of the image in ECR.
      { Action = ["ecr:GetAuthorizationToken", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"], Resource = ["*"] },
    ]
    # The container's end of a tunnel.
    task = [{
      Action = [
        "ssmmessages:CreateControlChannel", "ssmmessages:CreateDataChannel",
        "ssmmessages:OpenControlChannel", "ssmmessages:OpenDataChannel",
      ]
      Resource = ["*"]
    }]
  }
}

resource "aws_iam_role" "this" {
  for_each = local.statements

  name = "${var.iam_name}-${each.key}"
  tags = var.tags

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRole"
      Principal = { Service = "ecs-tasks.amazonaws.com" }
      Condition = { StringEquals = { "aws:SourceAccount" = local.account } }
    }]
  })
}

resource "aws_iam_role_policy" "this" {
  for_each = local.statements

  name = each.key
  role = aws_iam_role.this[each.key].name
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for statement in each.value : merge({ Effect = "Allow" }, statement)]
  })
}

resource "aws_iam_policy" "tunnel" {
  name        = "${var.iam_name}-tunnel"
  description = "For people who reach the Metaflow metadata service from outside its VPC"
  tags        = var.tags

  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect    = "Allow"
        Action    = ["ecs:ListTasks", "ecs:DescribeTasks"]
        Resource  = ["*"]
        Condition = { ArnEquals = { "ecs:cluster" = aws_ecs_cluster.this.arn } }
      },
      {
        Effect = "Allow"
        Action = ["ssm:StartSession"]
        Resource = [
          "arn:${local.partition}:ecs:${local.region}:${local.account}:task/${var.name}/*",
          "arn:${local.partition}:ssm:${local.region}::document/AWS-StartPortForwardingSession",
        ]
        # Without this, the same call with no document opens a shell.
        Condition = { BoolIfExists = { "ssm:SessionDocumentAccessCheck" = "true" } }
      },
      {
        Effect    = "Allow"
        Action    = ["ssm:TerminateSession", "ssm:ResumeSession"]
        Resource  = ["*"]
        Condition = { StringLike = { "ssm:resourceTag/aws:ssmmessages:session-id" = "$${aws:userid}*" } }
      },
      { Effect = "Allow", Action = ["ssmmessages:OpenDataChannel"], Resource = ["*"] },
    ]
  })
}
